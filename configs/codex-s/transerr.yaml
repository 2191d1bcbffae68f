# TransERR on CoDEx-S, with typed negatives.
# Hardware: a CPU or 1 GPU.
data: codex-s
model: {width: 512}
sampling: {batch: 1024, group: 32, negatives: 128, typed: 0.5}
loss: {margin: 8, temperature: 1, penalty: 0.4}
optimiser: {rate: 0.003}
train: {steps: 3000, validations: 3}
