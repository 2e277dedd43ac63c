# Maps fictitious API keys to accounts. A real file contains credentials, so
# restrict access to it.
sk_live_acme: acme
rk_live_acme: acme
sk_test_acme: acme
sk_live_globex: globex
