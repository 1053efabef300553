"""From a request to a verified artifact: the formats, the ways to a service, the cache, bundles and signatures."""
