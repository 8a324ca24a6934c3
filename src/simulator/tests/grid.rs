//! A part of the grid that is quick enough for every run. `simulate CELLS SEED` runs more of it.

use simulator::grid::survey;

#[test]
fn no_cell_is_worse_than_stock_allows() {
    let worst = survey(40, 1).remove(0);
    println!("The worst cell uses {:.0}% of what is allowed: {worst:?}", 100.0 * worst.badness());
    assert!(worst.badness() <= 1.0);
}
