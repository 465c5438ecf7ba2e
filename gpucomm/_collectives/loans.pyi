from typing import final

@final
class Loan: ...
