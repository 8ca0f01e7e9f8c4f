about: Physical common sense, two solutions (Bisk et al. 2020)
dataset: baber/piqa
split: validation
shots_split: train
question: goal
options: ["{{ sol1 }}", "{{ sol2 }}"]
answer: label
answer_format: index0
style: cloze
