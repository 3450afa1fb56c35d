"""Arrow producers of no known library. Each offers one protocol, and nothing else."""


class Producer:
    def __init__(self, inner):
        self.inner = inner


class Stream(Producer):
    def __arrow_c_stream__(self, requested_schema=None):
        return self.inner.__arrow_c_stream__()


class Array(Producer):
    def __arrow_c_array__(self, requested_schema=None):
        return self.inner.__arrow_c_array__()


class DeviceArray(Producer):
    def __arrow_c_device_array__(self, requested_schema=None, **keywords):
        return self.inner.__arrow_c_device_array__()
