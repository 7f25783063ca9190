"""Makes tables and reports, and serves the MLflow UI, from the folders that runs and sweeps leave."""
