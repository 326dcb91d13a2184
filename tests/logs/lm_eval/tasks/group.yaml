group: tiny_quiz
task:
  - tiny_sums
  - tiny_colors
aggregate_metric_list:
  - metric: acc
    weight_by_size: true
