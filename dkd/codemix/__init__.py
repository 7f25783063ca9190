"""Turns English sentences into other languages, and into mixes of those languages with English.

`translators.SentenceTranslator` translates. `mixing.Mixer` aligns the words of a parallel text, finds its English
phrases, and switches those that are safe. Each of these steps is a column (see `columns`), which the cache job builds.
"""
