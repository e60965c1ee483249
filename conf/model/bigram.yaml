name: bigram
