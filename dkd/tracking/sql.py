"""Changes an MLflow database directly, for the few things that MLflow's client cannot do."""


def execute_in_transaction(uri: str, statements: list[str], **parameters: object) -> None:
    """Runs SQL statements, whose `:name` placeholders take the `parameters`, so that all or none take effect."""
    import sqlalchemy

    engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        for statement in statements:
            connection.execute(sqlalchemy.text(statement), parameters)
