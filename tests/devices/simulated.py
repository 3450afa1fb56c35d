"""One producer in the simulator, and the kinds of consumer that a third party may register."""

import dlpack_bridge as db
from tests.devices.arrays import Framework
from tests.devices.frameworks import register_mock
from tests.devices.mocks import framework


class World:
    """The producer works on `stream`, and the consumers on `theirs`.

    Each of them makes a capsule of what it takes.
    """

    def __init__(self, cuda, stream, theirs):
        self.cuda, self.theirs = cuda, theirs
        self.producer = producer = Framework(cuda, "producer", stream)
        self.wrong_values = producer.wrong_values
        # Its framework does not say which stream it is on.
        members = {"__module__": "quiet_arrays", "framework": producer}
        self.Quiet = type("Quiet", producer.Array.__bases__, members)
        register_mock(producer, "torch", producer.from_dlpack)

        handing_on = {"wrap": lambda _, capsule: capsule, "alignment": 4}
        framework("naming", current_stream=lambda _, device: self.theirs, **handing_on)
        framework("silent", current_stream=lambda _, device: None, **handing_on)
        framework(
            "asking",
            takes="tensor",
            alignment=4,
            _wrap_check=None,
            wrap=lambda _, tensor: tensor.__dlpack__(stream=self.theirs, max_version=(1, 3)),
            current_stream=db.Adapter.current_stream,
            _orders_imports=True,
        )

    @property
    def stream(self):
        return self.producer.streams[0]

    @stream.setter
    def stream(self, handle):
        self.producer.streams[0] = handle

    def produce(self, values, kind=None):
        return self.producer.produce(values, kind=kind)

    def consume(self, region, stream, expected):
        self.producer.check(region, expected, stream)
