# One of the runs behind docs/results.md.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
task: [commonsense_qa]
limit: 300
out: runs/smollm2-1.7b
