//! Draws the Mandelbrot set by divide and conquer: `cargo run --release --example mandelbrot [WIDTH]`.
//!
//! A tile whose whole border is inside the set is inside it too, and is filled at once. Any other
//! is halved. Tiles differ in cost a thousandfold, so idle workers steal to even the load.

use std::env;

use actix_workpool::{Error, Job, JobContext, Pool};
use image::{GenericImage, Rgb, RgbImage};
use indicatif::{ProgressBar, ProgressStyle};

const MOST_ITERATIONS: u32 = 3000;
const SMALLEST_SIDE: u32 = 16;

#[derive(Clone)]
struct Tile {
    left: u32,
    top: u32,
    width: u32,
    height: u32,
    /// The width of a pixel in the complex plane.
    scale: f64,
    bar: ProgressBar,
}

impl Tile {
    /// The iterations until the point escapes, or `None` if it is in the set.
    fn escape(&self, x: u32, y: u32) -> Option<u32> {
        let c = (f64::from(self.left + x) * self.scale - 2.2, f64::from(self.top + y) * self.scale - 1.2);
        let mut z = (0.0, 0.0);
        (0..MOST_ITERATIONS).find(|_| {
            z = (z.0 * z.0 - z.1 * z.1 + c.0, 2.0 * z.0 * z.1 + c.1);
            z.0 * z.0 + z.1 * z.1 > 4.0
        })
    }

    fn is_inside(&self) -> bool {
        let rows = (0..self.width).flat_map(|x| [(x, 0), (x, self.height - 1)]);
        let columns = (0..self.height).flat_map(|y| [(0, y), (self.width - 1, y)]);
        rows.chain(columns).all(|(x, y)| self.escape(x, y).is_none())
    }

    fn halves(&self) -> [Tile; 2] {
        let (width, height) = (self.width / 2, self.height / 2);
        if self.width > self.height {
            [
                Tile { width, ..self.clone() },
                Tile { left: self.left + width, width: self.width - width, ..self.clone() },
            ]
        } else {
            [
                Tile { height, ..self.clone() },
                Tile { top: self.top + height, height: self.height - height, ..self.clone() },
            ]
        }
    }
}

fn colour(escape: Option<u32>) -> Rgb<u8> {
    let shade = escape.map_or(0.0, |iterations| f64::from(iterations + 1).ln() / 5.0);
    Rgb([shade.powi(3), shade.powi(2), shade].map(|channel| (channel * 255.0) as u8))
}

impl Job for Tile {
    type State = ();
    type Output = RgbImage;
    type Error = Error;

    fn run(self, state: &mut (), cx: &JobContext) -> Result<RgbImage, Error> {
        let mut image = RgbImage::new(self.width, self.height);
        if self.width.max(self.height) <= SMALLEST_SIDE {
            image.enumerate_pixels_mut().for_each(|(x, y, pixel)| *pixel = colour(self.escape(x, y)));
        } else if !self.is_inside() {
            for (x, y, child) in self.halves().map(|half| (half.left - self.left, half.top - self.top, cx.spawn(half)))
            {
                image
                    .copy_from(&cx.wait(child, state).map_err(Error::flatten)?, x, y)
                    .expect("a half fits in its tile");
            }
            return Ok(image);
        }
        self.bar.inc((self.width * self.height).into());
        Ok(image)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let width: u16 = env::args().nth(1).map_or(Ok(4000), |width| width.parse())?;
    let (width, height) = (u32::from(width.max(4)), u32::from(width.max(4)) * 3 / 4);
    let style = ProgressStyle::with_template("{wide_bar} {percent}% of {human_len} pixels, {eta} left")?;
    let bar = ProgressBar::new((width * height).into()).with_style(style);

    let pool = Pool::builder().start().wait()?;
    let whole = Tile { left: 0, top: 0, width, height, scale: 3.2 / f64::from(width), bar: bar.clone() };
    pool.send(whole).wait()?.save("mandelbrot.png")?;
    bar.finish();

    println!("Drew {} pixels in mandelbrot.png", bar.position());
    for worker in pool.stats().each_worker {
        println!("Worker {} ran {} tiles, {} of them stolen", worker.id, worker.children_run, worker.steals);
    }
    Ok(())
}
