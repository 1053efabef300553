"""A container's health check: fails unless the service that the environment describes answers /healthz."""

import os
import ssl
from http.client import HTTPConnection, HTTPSConnection


def main() -> int:
    port = int(os.environ.get("KERNELGEN_PORT") or 8000)
    connection = HTTPConnection("localhost", port, timeout=4)
    if os.environ.get("KERNELGEN_TLS_CERT"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the certificate names the public host
        connection = HTTPSConnection("localhost", port, timeout=4, context=context)
    connection.request("GET", "/healthz")
    return int(connection.getresponse().status != 200)


if __name__ == "__main__":
    raise SystemExit(main())
