# One of the runs behind docs/results.md.
model: google/flan-t5-base
task: [arc_easy, commonsense_qa, openbookqa, winogrande]
limit: 500
out: runs/flan-t5-base
