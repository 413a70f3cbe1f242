"""Jobs: what users do with a subject and another library. Each is the law ``works_with.NAME``.

``declaring`` says what a job is, ``fit`` which subjects and sizes it suits, and ``verdict`` how it
is judged. ``carrying_on`` finds every op that a blocked job lacks. The other files hold the jobs.
"""
