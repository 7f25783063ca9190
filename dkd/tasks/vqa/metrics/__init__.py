"""The official VQA accuracy, and the scores of a run or of a file of predictions."""
