"""The server's TLS settings."""

import ssl

from headlong.server.options import ServerOptions
from headlong.types.errors import OptionError


def make_tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if options.ssl_certfile is None:
        return None
    context, at_fault = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "ssl_certfile and ssl_keyfile"
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, _refuse_password)
        if options.ssl_ca_certs:
            at_fault = "ssl_ca_certs"
            context.load_verify_locations(options.ssl_ca_certs)
        if options.ssl_ciphers:
            at_fault = "ssl_ciphers"
            context.set_ciphers(options.ssl_ciphers)
    except ssl.SSLError as error:
        reason = (getattr(error, "reason", None) or "not in the expected form").lower().replace("_", " ")
        raise OptionError(f"{at_fault} cannot be used: {reason}") from None
    except OSError as error:
        raise OptionError(f"{at_fault} cannot be read: {error.strerror}") from None
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    return context


def _refuse_password() -> str:
    """OpenSSL would ask at the terminal, and a service has none."""
    raise OptionError("the TLS key has a password; remove it with `openssl pkey -in KEY -out PLAIN_KEY`")
