"""A container's health check: fails unless the service that the environment describes answers /healthz."""

import os
import ssl
from http.client import HTTPConnection, HTTPSConnection

DEFAULT_PORT = 8000


def main() -> int:
    named = os.environ.get("KERNELGEN_PORT", "").strip()
    port = int(named) if named.isdecimal() else DEFAULT_PORT  # Kubernetes may have set it to a URL
    connection = HTTPConnection("localhost", port, timeout=4)
    if os.environ.get("KERNELGEN_TLS_CERT"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # the certificate names the public host
        context.verify_mode = ssl.CERT_NONE
        connection = HTTPSConnection("localhost", port, timeout=4, context=context)
    connection.request("GET", "/healthz")
    return 0 if connection.getresponse().status == 200 else 1


if __name__ == "__main__":
    raise SystemExit(main())
