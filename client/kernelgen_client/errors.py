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
