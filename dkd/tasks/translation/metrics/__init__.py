"""Scores translations by BLEU and chrF."""
