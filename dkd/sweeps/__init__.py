"""Trains many students from one cache with Ray Tune, and ranks them. Start reading at `driver.py`.

- A *point* gives values to some of the keys that the sweep varies.
- A *setting* is a point that the search has chosen to try. Settings are numbered from 1.
- A *trial* is one training run: a setting with one seed.
- The *record*, `sweep.json`, holds every setting and trial. A sweep resumes from it alone.
"""
