# ComplEx with inverse relations, sampled softmax and N3 regularisation, following Lacroix et al. (2018).
# Also a starting point for DistMult and QuatE.
# Hardware: a CPU or 1 GPU.
data: fb15k-237
model: {score: complex, width: 200, initial: 0.1, inverse: true}
sampling: {batch: 4096, group: 64, negatives: 128, typed: 0.5, filter_known: false, frequency_weights: false}
loss: {kind: softmax, penalty: 0, n3: 0.02}
optimiser: {rate: 0.02, dense_gain: 0.5}
train: {steps: 2000, validations: 1}
