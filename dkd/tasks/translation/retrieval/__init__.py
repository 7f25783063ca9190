"""Baselines that translate with retrieved images: UVR-NMT, PLUVR and IR-NMT. `task.py` joins the parts."""
