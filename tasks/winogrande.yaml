about: Which of two names fills the blank (Sakaguchi et al. 2020)
dataset: allenai/winogrande
config: winogrande_xl
split: validation
shots_split: train
question: sentence
options: ["{{ option1 }}", "{{ option2 }}"]
answer_format: index1
blank: _
style: cloze
cloze_prompt: "{{ question }}"
letter_prompt: "Fill in the blank: {{ question }}\n{{ options }}\nAnswer:"
