# MMLU as it is usually published: 57 subjects, five shots.
model: HuggingFaceTB/SmolLM2-360M-Instruct
task: mmlu
shots: 5
out: runs/mmlu
