"""Signing a fragment, and checking one. No I/O."""

from gnusnode.swarm.protocol.identity import Identity, signed_by
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.vtg.peers.fragment import Fragment, FragmentLabel

_DOMAIN = b"gnus fragment 1\0"


def sign_label(identity: Identity, tag: bytes, label: FragmentLabel) -> bytes:
    """`tag` is the tenant's, so that nobody can move a fragment to another tenant."""
    return identity.sign(_DOMAIN + tag + label.pack())


def is_authentic(fragment: Fragment, tag: bytes) -> bool:
    label = fragment.label
    return signed_by(label.origin, _DOMAIN + tag + label.pack(), fragment.signature)


def open_fragment(data: bytes, tag: bytes) -> Fragment:
    """Honest nodes pass on only what they checked, so a bad fragment is its sender's fault."""
    try:
        fragment = Fragment.unpack(data)
    except ValueError as error:
        raise BadPeer(str(error)) from None
    if not is_authentic(fragment, tag):
        raise BadPeer("a wrong signature on a fragment")
    return fragment
