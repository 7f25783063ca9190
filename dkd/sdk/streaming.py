"""Lets a teacher whose outputs are costly, such as generated replies, hand each one over as soon as it is finished.

The cache job writes it to a journal at once. So a job that is killed in the middle of a shard loses no finished output,
and the next job asks for none of them again.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Generator, Sequence

from dkd.sdk.reuse import Input, Output, ReusingPreprocessor
from dkd.sdk.teacher import Sample


class StreamingPreprocessor(ReusingPreprocessor[Input, Output]):
    """A `ReusingPreprocessor` that implements `stream` in place of `compute`, and whose outputs go into a journal.

    The journal also keeps the outputs of the records that `samples` leaves out, so that those are not computed again.
    """

    @abstractmethod
    def stream(self, inputs: Sequence[Input], counts: Counter[str]) -> Generator[tuple[int, Output], None, None]:
        """Runs the teacher, and yields each input's index and output as soon as that is finished, in any order.

        The inputs are as for `compute`. A job that is asked to stop closes the generator early.
        """

    @abstractmethod
    def to_journal(self, output: Output) -> Sample:
        """Returns an output as a record that JSON can hold, and any arrays. The arrays keep their types."""

    @abstractmethod
    def from_journal(self, entry: Sample) -> Output:
        """Returns the output that `to_journal` made this entry of."""

    def compute(self, inputs: Sequence[Input], counts: Counter[str]) -> list[Output]:
        output_by_index = dict(self.stream(inputs, counts))
        return [output_by_index[index] for index in range(len(inputs))]
