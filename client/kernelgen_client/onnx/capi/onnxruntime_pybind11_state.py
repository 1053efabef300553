"""ONNX Runtime's names for the errors that a session raises in the same cases."""

from kernelgen_client.errors import ArgumentError, ConfigError, KernelgenError, LoadError, TerminatedError

Fail = RuntimeException = EPFail = EngineError = KernelgenError
InvalidArgument = ArgumentError
InvalidGraph = InvalidProtobuf = NoModel = NoSuchFile = NotFound = NotImplemented = ConfigError
ModelLoaded = ModelRequiresCompilation = DeviceReset = LoadError
ModelLoadCanceled = TerminatedError
