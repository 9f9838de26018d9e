//! An actix-web service that resizes posted images in a pool.
//!
//! `cargo run --release --example thumbnails` serves on 127.0.0.1:8080, or on the port in `PORT`.

use std::convert::Infallible;
use std::env;
use std::io::Cursor;
use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::web::{self, Bytes, Data, Query};
use actix_web::{App, HttpResponse, HttpServer, get, post};
use actix_workpool::prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use actix_workpool::{Error, Job, JobContext, Pool, Submit};
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage};

const LARGEST_UPLOAD: usize = 20 << 20;
const LARGEST_THUMBNAIL: u32 = 2048;

/// Each worker's own output buffer, which it keeps between jobs.
#[derive(Default)]
struct Encoder {
    buffer: Vec<u8>,
}

impl Encoder {
    fn png(&mut self, image: &DynamicImage) -> Result<Bytes, ImageError> {
        self.buffer.clear();
        image.write_to(Cursor::new(&mut self.buffer), ImageFormat::Png)?;
        Ok(Bytes::copy_from_slice(&self.buffer))
    }
}

struct Thumbnail {
    image: Bytes,
    size: u32,
}

impl Job for Thumbnail {
    type State = Encoder;
    type Output = Bytes;
    type Error = ImageError;

    fn run(self, encoder: &mut Encoder, _: &JobContext<Encoder>) -> Result<Bytes, ImageError> {
        let mut decoder = ImageReader::new(Cursor::new(self.image)).with_guessed_format()?.into_decoder()?;
        // A small file can declare a huge picture.
        Limits::default().reserve(decoder.total_bytes())?;
        let orientation = decoder.orientation()?;
        let mut small = DynamicImage::from_decoder(decoder)?.thumbnail(self.size, self.size);
        small.apply_orientation(orientation);
        encoder.png(&small)
    }

    fn weight(&self) -> usize {
        self.image.len()
    }
}

/// A picture to try the service with. One pool takes any job type that shares its state.
struct Sample;

impl Job for Sample {
    type State = Encoder;
    type Output = Bytes;
    type Error = ImageError;

    fn run(self, encoder: &mut Encoder, _: &JobContext<Encoder>) -> Result<Bytes, ImageError> {
        encoder.png(&RgbImage::from_fn(1024, 768, |x, y| [(x / 4) as u8, (y / 3) as u8, (x ^ y) as u8].into()).into())
    }
}

#[derive(serde::Deserialize)]
struct Options {
    size: Option<u32>,
}

#[post("/thumbnail")]
async fn thumbnail(pool: Data<Pool<Encoder>>, options: Query<Options>, image: Bytes) -> HttpResponse {
    let size = options.size.unwrap_or(128);
    if !(1..=LARGEST_THUMBNAIL).contains(&size) {
        return HttpResponse::BadRequest().body(format!("size must be from 1 to {LARGEST_THUMBNAIL}\n"));
    }
    respond(pool.send(Submit::new(Thumbnail { image, size }).timeout(Duration::from_secs(10))).await)
}

#[get("/sample.png")]
async fn sample(pool: Data<Pool<Encoder>>) -> HttpResponse {
    respond(pool.send(Sample).await)
}

fn respond(outcome: Result<Bytes, Error<ImageError>>) -> HttpResponse {
    let error = match outcome {
        Ok(png) => return HttpResponse::Ok().content_type("image/png").body(png),
        Err(error) => error,
    };
    let status = match error {
        Error::Failed(_) => StatusCode::UNPROCESSABLE_ENTITY,
        Error::Timeout { .. } => StatusCode::GATEWAY_TIMEOUT,
        Error::QueueFull | Error::Closed { .. } | Error::Unavailable { .. } => StatusCode::SERVICE_UNAVAILABLE,
        // A panic's message is not for clients.
        _ => return HttpResponse::InternalServerError().finish(),
    };
    HttpResponse::build(status).content_type("text/plain; charset=utf-8").body(format!("{}: {error}\n", error.code()))
}

#[get("/metrics")]
async fn metrics(registry: Data<Registry>) -> actix_web::Result<HttpResponse> {
    let text = TextEncoder.encode_to_string(&registry.gather()).map_err(actix_web::error::ErrorInternalServerError)?;
    Ok(HttpResponse::Ok().content_type(TEXT_FORMAT).body(text))
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let port: u16 = env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let registry = Registry::new();

    // Built outside the closure below, which runs once for each HTTP worker.
    let builder = Pool::builder().name("thumbnails").queue_capacity(32).metrics(&registry);
    let pool = builder.start_with(|| Ok::<_, Infallible>(Encoder::default())).await?;

    let shared = (Data::new(pool.clone()), Data::new(registry));
    let server = HttpServer::new(move || {
        App::new()
            .app_data(shared.0.clone())
            .app_data(shared.1.clone())
            .app_data(web::PayloadConfig::new(LARGEST_UPLOAD))
            .service((thumbnail, sample, metrics))
    })
    // So that a client's disconnect drops its handler, which cancels its job.
    .h1_allow_half_closed(false)
    .bind(("127.0.0.1", port))?;

    let url = format!("http://{}", server.addrs()[0]);
    println!("Listening on {url}, with metrics at /metrics. Try:");
    println!("curl -sf {url}/sample.png | curl -sf --data-binary @- '{url}/thumbnail?size=128' -o thumbnail.png");

    // On SIGTERM the server finishes its requests and returns. The pool is still running then.
    server.run().await?;
    let report = pool.close(Duration::from_secs(10)).await;
    println!("Closed: {} jobs finished, {} still running.", report.stats.finished, report.still_running.len());
    Ok(())
}
