"""Operations on a whole workspace, such as creation, audit and erasure."""
