"""Each actor of the embedded cluster imports this first: the cluster has a scratch HOME, and actors need the caches.

Ray's runtime environments could do the same, but they start each actor's Python twice.
"""

import os

os.environ["HOME"] = os.environ["MOERAY_REAL_HOME"]
