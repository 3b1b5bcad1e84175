import ssl

import trustme


class Certificates:
    """A throwaway authority and a certificate for loopback, as files."""

    def __init__(self, folder, *names):
        authority = trustme.CA()
        server = authority.issue_cert("127.0.0.1", "localhost", *names)
        self.ca, self.cert, self.key = (folder / f"{name}.pem" for name in ("ca", "cert", "key"))
        authority.cert_pem.write_to_path(self.ca)
        server.cert_chain_pems[0].write_to_path(self.cert)
        server.private_key_pem.write_to_path(self.key)
        self.server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.configure_cert(self.server_context)
        self.client_context = ssl.create_default_context(cafile=self.ca)
