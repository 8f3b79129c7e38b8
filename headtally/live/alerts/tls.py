"""TLS for the sinks. The certificate and the host name are always verified."""

from __future__ import annotations

import ssl

from headtally.errors import HeadtallyError

_UNKNOWN_CA_CODES = (18, 19, 20, 21)  # X509_V_ERR values: self-signed, or an unknown issuer


def create_tls_context(ca_file: str | None) -> ssl.SSLContext:
    """Trust the certificates in `ca_file`, or by default those of the system."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError as error:
        raise HeadtallyError(f"ca_file {ca_file} contains no certificate in PEM format") from error
    except OSError as error:
        raise HeadtallyError(f"cannot read ca_file {ca_file}: {error.strerror}") from error
    # Python 3.13 added this flag, which rejects a private CA without a keyUsage extension.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def describe_connection_error(error: object) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        hint = "; for a private CA, set ca_file" if error.verify_code in _UNKNOWN_CA_CODES else ""
        return f"the TLS certificate was rejected: {error.verify_message.rstrip('.')}{hint}"
    return f"the connection failed: {getattr(error, 'strerror', None) or error}"
