"""Knows what a server serves, for the cache's fingerprint, whether the server is up, loading or gone."""

from contextlib import closing, suppress

from dkd.api import Failure, UserError, digest, user_cache_folder, write_text_atomically
from dkd.tasks.lm.served.connection import Connection, TransientError, Unreachable
from dkd.tasks.lm.served.listing import ServedModel, find_model
from dkd.tasks.lm.served.retrying import Retrier
from dkd.tasks.lm.teacher_keys import LmTeacherConfig


class ServerIsDown(UserError):
    """Nothing answers at `teacher.url`."""


class ServerIdentity:
    """Asks the server for its model once, so that a job's fingerprint stays as it began even if the server goes."""

    def __init__(self, keys: LmTeacherConfig) -> None:
        self.keys = keys
        self.is_remembered = False
        """Whether the server was down, so that the model is what it told an earlier job."""
        self._model: ServedModel | None = None
        self._has_looked = False
        self._note = user_cache_folder() / "served" / f"{digest([keys.url, keys.model])[:16]}.json"

    def look_up(self) -> ServedModel | None:
        """Returns the model, or None if one attempt fails. So a finished cache trains with no server and no key."""
        if not self._model and not self._has_looked:
            self._has_looked = True
            with suppress(Failure), closing(Connection(self.keys)) as connection:
                self._keep(find_model(connection, self.keys.model))
        return self._model

    def require(self) -> ServedModel:
        """Returns the model, and waits for a server that is loading it.

        For a server that is down it returns what that last said, so that a new student can have a cache's replies.
        """
        if self._model:
            return self._model
        try:
            with closing(Connection(self.keys)) as connection:
                return self._keep(self.ask(connection))
        except ServerIsDown:
            with suppress(OSError, ValueError):
                self._model = ServedModel.model_validate_json(self._note.read_bytes())
                self.is_remembered = True
                return self._model
            raise

    def ask(self, connection: Connection) -> ServedModel:
        """Waits only for a server that answers, since an address at which nothing listens is usually a mistake."""
        try:
            return find_model(connection, self.keys.model)
        except Unreachable as error:
            raise ServerIsDown(f"{error} Start it, or check teacher.url.") from None
        except TransientError:
            return Retrier(self.keys.patience).call(lambda: find_model(connection, self.keys.model))

    def _keep(self, model: ServedModel) -> ServedModel:
        self._model = model
        with suppress(OSError):  # A compute node's home may be read-only.
            write_text_atomically(self._note, model.model_dump_json())
        return model
