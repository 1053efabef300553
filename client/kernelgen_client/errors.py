"""Every exception that the client raises."""


class KernelgenError(Exception):
    """The base of all of kernelgen's errors."""


class ConfigError(KernelgenError):
    """The config or the target was refused; the message names the field and the cause."""


class ArgumentError(KernelgenError):
    """An argument does not fit the kernel. No code has run."""


class ServiceError(KernelgenError):
    """The kernel is not at hand, and the service could not or would not supply it."""


class TrustError(KernelgenError):
    """The code is not known to be the service's answer to this request."""


class LoadError(KernelgenError):
    """This host cannot run that target, or cannot map code."""


class TerminatedError(KernelgenError):
    """A call was ended by `RunOptions.terminate`, or the opening of a session was cancelled."""


# Where ONNX Runtime raises a built-in error, a session's error is of that kind too.


class MissingInputError(ArgumentError, ValueError):
    """A feed lacks one of the model's inputs, or a bound buffer its type or shape."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument of a session is the wrong kind of object."""


class ModelTypeError(ConfigError, TypeError):
    """What was given as a model is no path, bytes, ModelProto or graph config."""


class TensorError(ArgumentError, RuntimeError):
    """A value is no tensor, or an `OrtValue` or `IOBinding` cannot take it."""


class MissingEntryError(ArgumentError, RuntimeError, KeyError):
    """A `SessionOptions` or `RunOptions` has no config entry with that key."""
