"""Runs a translation recipe's teachers, and fills the columns of its cache. Start with `spec`.

A recipe may have two teachers. A *translator* writes more training pairs (`translations`), and gives next-token
distributions for `loss.kd` (`distributions`). A *text encoder* gives the states that NST compares with (`outputs`).
The column `pairs` holds the training text itself, in the student's tokens.
"""
