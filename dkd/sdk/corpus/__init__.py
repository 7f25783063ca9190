"""What every task does with a corpus: find a split's files, hold out a validation set, and find overlap."""
