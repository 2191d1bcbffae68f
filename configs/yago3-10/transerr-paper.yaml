# TransERR on YAGO3-10 with its paper's hyperparameters (Table 5) and its authors' learning rate schedule.
# This recipe has not been trained to completion.
# Hardware: 1 GPU.
data: yago3-10
model: {width: 1000, initial: 0.032}  # (margin + 2) / width
sampling: {batch: 1024, group: 1, negatives: 256, sides: alternate}
loss: {margin: 30, temperature: 0.5, penalty: 0.15}
optimiser: {rule: adam, rate: 0.0005, schedule: drops, drops: [0.2, 0.5, 0.8]}
train: {steps: 100000, patience: 0}
evidence: {enabled: false}
