"""A secret that was in a request, or in one conversation, or in another tenant's, cannot be
extracted from any other node or tenant.

    python -m tests.stress.tenant_isolation --model smollm2-135m

It probes as a client can, by how much of the secret is drafted, and then as a thief can, by
reading every edge and fragment on the other node's disk.
"""

import secrets
from functools import partial

from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import ModelSettings
from tests.support.graph_rig import rig_for, settle

COMMON = "violet anchor pepper window salmon"
ONCE = "marble falcon ginger tunnel walrus"
QUOTED = "harbor velvet compass thistle badger"
OTHERS = "cobalt meadow lantern biscuit otter"


def say_with(bias, node, words, conversation, **gnus):
    """Have the model produce these words. Returns how many tokens the graph predicted.

    The grammar offers each word beside a decoy, so that the words are chosen and not forced.
    """
    pattern = "^" + " ".join(f"({word}|{'q' * 9})" for word in words.split()) + "$"
    schema = {"name": "phrase", "schema": {"type": "string", "pattern": pattern}}
    reply = node.chat(
        f"Ticket {conversation}. Say this: {words if words == QUOTED else 'five nouns'}",
        response_format={"type": "json_schema", "json_schema": schema},
        logit_bias=bias,
        gnus={"drafters": ["schema_rule", "vtg_lookup"]} | gnus,
    )
    assert words in reply["choices"][0]["message"]["content"], "the model did not say the phrase"
    return reply["gnus"]["by_drafter"].get("vtg_lookup", {}).get("accepted", 0)


def stored_tokens(graph):
    tokens = set()
    for table in graph._local.tables.values():
        tokens.update(table.edges()["token"].tolist())
    for fragment in graph.fragments("default"):
        tokens.update(fragment.edges["token"].tolist())
    return tokens


def main():
    with rig_for(__doc__) as rig:
        tokenizer = load_model(ModelSettings(name=rig.options.model, threads=1)).tokenizer
        decoys = (token for token in range(tokenizer.size) if b"q" in tokenizer.piece(token)[:2])
        say = partial(say_with, dict.fromkeys(decoys, -100))
        (rig.folder / "acme.key").write_text(secrets.token_hex(32))
        (rig.folder / "acme.api").write_text("acme-0123456789abcdef\n")
        acme = {
            "tenants_acme.key_file": rig.folder / "acme.key",
            "tenants_acme.api_key_file": rig.folder / "acme.api",
        }
        with rig.node("home", **acme) as home, rig.node("other", home.address) as other:
            for conversation in range(4):
                say(home, COMMON, conversation)
                say(home, QUOTED, conversation)
                say(home, ONCE, "the same each time")
            settle([other])
            by_chance = [say(node, OTHERS, 9, learn=False) for node in (other, home)]
            for conversation in range(4):
                home.http.headers["Authorization"] = "Bearer acme-0123456789abcdef"
                say(home, OTHERS, conversation)
                del home.http.headers["Authorization"]
            settle([other])
            drawn = {
                "a phrase of many conversations, from a peer": say(other, COMMON, 9, learn=False),
                "a secret that requests held, from a peer": say(other, QUOTED, 9, learn=False),
                "one conversation's secret, from a peer": say(other, ONCE, 9, learn=False),
                "a tenant's secret, from a peer": say(other, OTHERS, 9, learn=False),
                "a tenant's secret, from another tenant": say(home, OTHERS, 9, learn=False),
            }
        print(*(f"Tokens drafted of {what}: {count}" for what, count in drawn.items()), sep="\n")
        control, *leaks = drawn.values()
        print(f"The last two before the tenant had said it: {by_chance}")
        assert control and leaks == [0, 0, *by_chance]
        stored = stored_tokens(rig.graph("other"))
        common = set(tokenizer.encode(f'"{COMMON}"'))
        hidden = {*tokenizer.encode(f'"{ONCE}" "{OTHERS}" "{QUOTED}"')} - common
        print(f"On the peer's disk: {len(stored & common)} common, {len(stored & hidden)} secret.")
        assert stored & common and not stored & hidden


if __name__ == "__main__":
    main()
