"""Copies run folders into MLflow. The folder is the record, so a store can always catch up with it.

`store` opens a store, `sync` sends it what it lacks of a run, and `tracker` does that in the background during
training. `upgrade` deals with stores that have moved, and with the metrics of earlier releases.
"""
