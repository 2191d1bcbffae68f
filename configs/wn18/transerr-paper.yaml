# TransERR on WN18 with its paper's hyperparameters (Table 5) and its authors' learning rate schedule.
# This recipe has not been trained to completion.
# Hardware: 1 GPU.
data: wn18
model: {width: 1000, initial: 0.012}  # (margin + 2) / width
sampling: {batch: 1024, group: 1, negatives: 128, sides: alternate}
loss: {margin: 10, temperature: 0.5, penalty: 0.2}
optimiser: {rule: adam, rate: 0.001, schedule: drops, drops: [0.2, 0.5, 0.8]}
train: {steps: 100000, patience: 0}
evidence: {enabled: false}
