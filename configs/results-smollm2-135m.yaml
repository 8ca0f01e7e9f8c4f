# One of the runs behind docs/results.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: [arc_easy, commonsense_qa, openbookqa, winogrande]
limit: 500
out: runs/smollm2-135m
