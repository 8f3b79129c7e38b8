"""Certificate verification for HTTPS and RTSPS cameras."""

from __future__ import annotations

import socket
import ssl
from urllib.parse import urlsplit

import certifi

from headtally.live.config import Camera

_DEFAULT_PORTS = {"https": 443, "rtsps": 322}


def build_tls_options(camera: Camera) -> dict[str, str]:
    """Return FFmpeg's options. They apply to an HTTP camera too, which may redirect to HTTPS."""
    return {"tls_verify": str(int(camera.tls_verify)), "ca_file": _get_ca_file(camera)}


def diagnose_handshake(camera: Camera) -> str | None:
    """Return why the TLS handshake fails, or None. FFmpeg reports only "Input/output error"."""
    parts = urlsplit(camera.url or "")
    if parts.scheme not in _DEFAULT_PORTS or not camera.tls_verify:
        return None
    address = parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
    try:
        context = ssl.create_default_context(cafile=_get_ca_file(camera))
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # FFmpeg is not strict either
        with socket.create_connection(address, camera.timeout) as connection:
            context.wrap_socket(connection, server_hostname=parts.hostname).close()
    except ssl.SSLCertVerificationError as error:
        reason = error.verify_message.partition(",")[0]  # the remainder is the host's name
        return (
            f"the TLS certificate is not trusted ({reason}); set ca_file to the certificate "
            "that signed it, and use a host that it names"
        )
    except ssl.SSLError as error:
        return f"the TLS handshake failed ({error.reason}); check that the port serves TLS"
    except OSError:
        return None
    return None


def _get_ca_file(camera: Camera) -> str:
    """PyAV's wheel looks for root certificates only where its build machine has them."""
    return camera.ca_file or ssl.get_default_verify_paths().cafile or certifi.where()
