task: tiny_words
dataset_path: json
dataset_kwargs:
  data_files:
    test: tasks/words.jsonl
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: answer
generation_kwargs:
  until: ["."]
filter_list:
  - name: whole-answer
    filter:
      - function: take_first
  - name: first-letter
    filter:
      - function: regex
        regex_pattern: "([a-z])"
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
