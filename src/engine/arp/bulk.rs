//! When reading one of the kernel's tables whole is cheaper than asking about each address.

/// About how many entries of a bulk read cost what one question does.
const ENTRIES_PER_QUESTION: usize = 128;

/// The most entries to read, if a read is due after so many `questions`. One is due at `first`, and at each doubling, so a
/// table that is too large to read costs about what the questions did.
pub fn bulk_read_due(questions: usize, first: usize) -> Option<usize> {
    (questions >= first && questions.is_power_of_two()).then(|| questions * ENTRIES_PER_QUESTION)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_try_comes_after_twice_the_questions_and_may_read_twice_as_much() {
        let tries: Vec<_> = (0..20).filter_map(|questions| Some((questions, bulk_read_due(questions, 4)?))).collect();
        assert_eq!(tries, [(4, 512), (8, 1024), (16, 2048)]);
    }
}
