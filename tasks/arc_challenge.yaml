about: School science questions, the challenge set (Clark et al. 2018)
dataset: allenai/ai2_arc
config: ARC-Challenge
shots_split: train
options: choices.text
answer: "{{ choices.label.index(answerKey) }}"
answer_format: index0
style: cloze
