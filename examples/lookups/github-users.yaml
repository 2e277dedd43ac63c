# Maps fictitious tokens to users. A real file contains credentials, so restrict
# access to it.
ghp_ada_laptop: ada
ghu_enterprise_ada: ada
ghp_grace_laptop: grace
