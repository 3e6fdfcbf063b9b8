rows: 3
depths: [2, 4]
words: --one --two
title: a title
options:
  verbose: true
  quiet: false
  rate: 1.0e-5
  name: it's here
  sizes: [1, 2]
sites:
  north: {factor: 2}
  south: {factor: 3}
