about: School science questions, the easy set (Clark et al. 2018)
dataset: allenai/ai2_arc
config: ARC-Easy
shots_split: train
options: choices.text
answer: "{{ choices.label.index(answerKey) }}"
answer_format: index0
style: cloze
