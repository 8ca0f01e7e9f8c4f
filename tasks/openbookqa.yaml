about: Elementary science facts applied (Mihaylov et al. 2018)
dataset: allenai/openbookqa
config: main
shots_split: train
question: question_stem
options: choices.text
answer: answerKey
answer_format: letter
style: cloze
cloze_prompt: "{{ question }}"
