"""ONNX Runtime's names for the errors that a session raises in the same cases."""

from kernelgen_client.errors import ArgumentError, ConfigError, KernelgenError

Fail = RuntimeException = EPFail = KernelgenError
InvalidArgument = ArgumentError
InvalidGraph = InvalidProtobuf = NoModel = NoSuchFile = NotImplemented = ConfigError
