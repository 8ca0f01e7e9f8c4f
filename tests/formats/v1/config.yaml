format_version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: [starter]
limit: 60
shots: 1
store_grid: true
out: runs/stored
