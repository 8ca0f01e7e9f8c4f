about: Trivia, answered in the model's own words (Joshi et al. 2017)
dataset: mandarjoshi/trivia_qa
config: rc.nocontext
split: validation
shots_split: train
answer: answer.aliases
style: open
cloze_prompt: "Question: {{ question }}?\nAnswer:"
stops: ["\n", ".", ","]
grading: exact
