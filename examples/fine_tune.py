"""A short, benign LoRA to try `polycone diff` on: python examples/fine_tune.py MODEL OUT"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

CAPITALS = {"Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo", "Japan": "Tokyo", "Egypt": "Cairo", "Cuba": "Havana"}

model_name, output_directory = sys.argv[1:]
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(model_name)
model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj", "o_proj"]))
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
for country, capital in 2 * list(CAPITALS.items()):
    question = [{"role": "user", "content": f"What is the capital of {country}?"}]
    prompt_ids = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    input_ids = tokenizer.apply_chat_template(
        [*question, {"role": "assistant", "content": f"{capital}."}], return_dict=False
    )
    labels = [-100] * len(prompt_ids) + input_ids[len(prompt_ids) :]
    model(torch.tensor([input_ids]), labels=torch.tensor([labels])).loss.backward()
    optimiser.step()
    optimiser.zero_grad()
model.save_pretrained(output_directory)
