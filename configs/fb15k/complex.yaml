# ComplEx with inverse relations, sampled softmax and N3 regularisation, tuned for a short training time.
# Hardware: a CPU or 1 GPU.
data: fb15k
model: {score: complex, width: 512, inverse: true}
sampling: {batch: 2048, group: 64, negatives: 256, typed: 0.5, filter_known: false, frequency_weights: false}
loss: {n3: 0.002}
optimiser: {rate: 0.025}
train: {epochs: 11, validations: 1}
